"""A few steps of each library, with models made from random weights."""

import pytest
import torch
from gpu_support import capped, gibibytes
from support import GIB

import torch_pool


@pytest.fixture
def language_model():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def losses_under_trainer(model, folder):
    from transformers import Trainer, TrainingArguments

    tokens = torch.arange(128)
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        skip_memory_metrics=False,
    )
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 16
    )
    assert trainer.train().metrics["train_mem_gpu_peaked_delta"] > 0
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_transformers_trainer(language_model, tmp_path):
    pytest.importorskip("accelerate")
    losses = losses_under_trainer(language_model, tmp_path)
    assert losses[-1] < losses[0]


def test_peft(language_model, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    losses = losses_under_trainer(peft.get_peft_model(language_model, config), tmp_path)
    assert losses[-1] < losses[0]


def test_accelerate_finds_a_batch_size():
    accelerate = pytest.importorskip("accelerate")

    @accelerate.find_executable_batch_size(starting_batch_size=64)
    def train(batch_size):
        gibibytes(batch_size / 8).zero_()
        return batch_size

    with capped(4 * GIB):
        assert 16 <= train() <= 32


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.utilities.memory import is_oom_error

    losses = []

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 1)

        def training_step(self, batch):
            loss = (self.layer(batch) - 5).square().mean()
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        max_steps=6,
        barebones=True,
        default_root_dir=tmp_path,
        plugins=[LightningEnvironment()],
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.ones(64, 64), batch_size=8))
    assert losses[-1] < losses[0]
    assert torch_pool.stats().peak_live_bytes > 0
    with pytest.raises(torch.OutOfMemoryError) as caught:
        gibibytes(4096)
    assert is_oom_error(caught.value)
