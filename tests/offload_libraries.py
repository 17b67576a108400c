"""Offloading under real libraries, each where it is installed. As in offload_cases.py."""

import offload_jobs as jobs
import pytest
import torch


def llama(where):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=8, **sizes)
    return transformers.LlamaForCausalLM(config).to(where)


@pytest.mark.parametrize("is_lora", [False, True])
def test_the_transformers_trainer_and_peft(bench, tmp_path, is_lora):
    def job(where):
        from transformers import Trainer, TrainingArguments

        model, tokens = llama(where), torch.arange(128) % 100
        if is_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        arguments = TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=2,
            logging_steps=1,
            save_steps=3,
            report_to=[],
            use_cpu=where.type == "cpu",
        )
        data = [{"input_ids": tokens, "labels": tokens}] * 64
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return [torch.tensor(each["loss"]) for each in trainer.state.log_history if "loss" in each]

    peft = pytest.importorskip("peft")
    bench.settings["recompute"] = "auto"
    last = bench.compare(job, 0.75)[-1]
    assert last.offloaded_activation_bytes + last.dropped_bytes > 0


def test_lightning(bench):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, where):
            super().__init__()
            self.model, self.losses = jobs.deep(where), []

        def training_step(self, batch):
            loss = self.model(jobs.batch(self.model, 8192)).square().mean()
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def job(where):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator=where.type, devices=1, max_steps=5, **quiet)
        trainer.fit(task := Task(where), torch.utils.data.DataLoader(range(5)))
        return torch.tensor(task.losses)

    assert bench.compare(job, 0.75)[-1].offloaded_activation_bytes > 0


def test_diffusers(bench):
    diffusers = pytest.importorskip("diffusers")

    def job(where):
        with where:
            model = diffusers.UNet2DModel(
                sample_size=8,
                block_out_channels=(256, 256),
                down_block_types=("DownBlock2D", "AttnDownBlock2D"),
                up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            ).eval()
            image = torch.randn(1, 3, 8, 8)
        with torch.no_grad():
            for time in range(6):
                image = image - 0.1 * model(image, time).sample
                yield image.sum()

    assert bench.compare(job, 0.6)[-1].offloaded_weight_bytes > 0


@pytest.mark.parametrize("make", [jobs.deep, jobs.wide])
def test_distributed_data_parallel(bench, tmp_path, make):
    def job(where):
        model = torch.nn.parallel.DistributedDataParallel(inner := make(where))
        model.width = inner.width
        return jobs.training(model, 8192 if make is jobs.deep else 4)

    backend = "nccl" if bench.where.type == "cuda" else "gloo"
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        bench.settings["recompute"] = "auto"
        stats = bench.compare(job, 0.6)
        assert stats[-2].host_bytes > 0
        assert any(each.recompute_step_bytes for each in stats) == (make is jobs.deep)
    finally:
        torch.distributed.destroy_process_group()
