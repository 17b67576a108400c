"""The ordinary programs of the `wide` benchmark."""

from dataclasses import replace

from benchmarks.programs import (
    compiled,
    diffusion,
    graphs,
    language,
    recommenders,
    recurrent,
    vision,
)
from benchmarks.programs.program import Program

_TUNED_ON = [
    Program(recurrent.lstm_cells),
    Program(recurrent.lstm_language_model),
    Program(graphs.gcn_whole_graph),
    Program(graphs.sage_sampled),
    Program(recommenders.dlrm),
    Program(vision.resnet_epochs, vision.TORCHVISION),
    Program(vision.resnet_huge_batch, vision.TORCHVISION),
    Program(vision.convnext, vision.TIMM),
    Program(vision.vit_emptying, vision.TIMM),
    Program(vision.faster_rcnn, vision.TORCHVISION),
    Program(diffusion.unet_training),
    Program(language.bert_tiny_batch, language.TRANSFORMERS),
    Program(language.bert_varying_lengths, language.TRANSFORMERS),
    Program(language.gpt2_accumulating, language.TRANSFORMERS),
    Program(language.lora_emptying, language.PEFT),
    Program(language.llama_sampling, language.TRANSFORMERS),
    Program(language.t5_beam_search, language.TRANSFORMERS),
    Program(compiled.compiled_transformer, compiled.IMPORTS, patience=180),
]

# These show whether tuning carries over to other programs. That holds only as long as nobody
# runs them while tuning.
_HELD_OUT = [
    Program(recurrent.gru_packed),
    Program(graphs.gat_small_graphs),
    Program(recommenders.two_towers),
    Program(vision.retinanet, vision.TORCHVISION),
    Program(vision.deeplab_emptying, vision.TORCHVISION),
    Program(diffusion.unet_sampling),
    Program(language.llama_checkpointing, language.TRANSFORMERS),
    Program(language.whisper_training, language.TRANSFORMERS),
    Program(compiled.compiled_cuda_graphs, compiled.IMPORTS, patience=180),
]

PROGRAMS = [*_TUNED_ON, *(replace(program, is_held_out=True) for program in _HELD_OUT)]
