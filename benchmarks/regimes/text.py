"""The regimes on a long text, with pretrained models."""

import math
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.regimes.problem import Problem, Source, Task, create_loader

TEXT_FILE = "text.txt"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
SECTION_COUNT = 8
LINE_TOKEN_COUNT = 14
WINDOW_TOKEN_COUNT = 32


def split_rows(row_count: int, train_size: int, scored_size: int, split: str) -> tuple[Tensor, Tensor]:
    """Return the indices of the training rows and of the rows of `split`, in a fixed random order."""
    order = torch.randperm(row_count, generator=torch.Generator().manual_seed(0))
    train, val, test = order[: train_size + 2 * scored_size].split([train_size, scored_size, scored_size])
    return train, val if split == "val" else test


def read_long_lines(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if len(line) > 35]


def create_text_classifier(source: Source) -> Problem:
    """The class of a line is the eighth of the text that it comes from."""
    lines = read_long_lines(source.directory / TEXT_FILE)
    labels = torch.arange(len(lines)) * SECTION_COUNT // len(lines)
    tokens = AutoTokenizer.from_pretrained(ENCODER)(
        lines, padding=True, truncation=True, max_length=LINE_TOKEN_COUNT, return_tensors="pt"
    )
    network = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=SECTION_COUNT).train()
    network.get_input_embeddings().requires_grad_(False)
    train, scored = split_rows(len(lines), 384, 2000, source.split)

    def compute_loss(network: nn.Module, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        return network(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss

    @torch.no_grad()
    def compute_accuracy() -> float:
        logits = network.eval()(tokens.input_ids[scored], tokens.attention_mask[scored]).logits
        return 100 * (logits.argmax(1) == labels[scored]).float().mean().item()

    loader = create_loader(
        tokens.input_ids[train], tokens.attention_mask[train], labels[train], batch_size=32
    )
    return Problem(Task(network, compute_loss, lr=3e-4), loader, 6, compute_accuracy)


def compute_language_model_loss(network: nn.Module, input_ids: Tensor) -> Tensor:
    return network(input_ids=input_ids, labels=input_ids).loss


def create_lora(source: Source) -> Problem:
    text = (source.directory / TEXT_FILE).read_text()
    tokens = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text, return_tensors="pt", verbose=False).input_ids
    windows = tokens[0].unfold(0, WINDOW_TOKEN_COUNT, WINDOW_TOKEN_COUNT)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL), config).train()
    train, scored = split_rows(len(windows), 48, 48, source.split)

    @torch.no_grad()
    def compute_perplexity() -> float:
        losses = [compute_language_model_loss(network.eval(), batch) for batch in windows[scored].split(8)]
        return math.exp(torch.stack(losses).mean())

    loader = create_loader(windows[train], batch_size=4)
    return Problem(Task(network, compute_language_model_loss, lr=3e-3), loader, 3, compute_perplexity)
