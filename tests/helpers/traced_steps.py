"""Tracing of one step without a Trainer."""

import transformers

from nflkit.tracing.step import Step, TracingOverrides
from nflkit.tracing.tracer import Tracer


def trace_step(model, batch, compute_loss, **overrides):
    tracer = Tracer(model, batch)
    step = Step(tracer, TracingOverrides(**overrides))
    with tracer.record_step():
        step.loss = compute_loss(batch)
    return step


def create_causal_model():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config).eval()
