"""LoRA adapters on a frozen language model."""

import warnings
from functools import partial

import pytest
import torch

from tests.stacks.architectures import ARCHITECTURES
from tests.stacks.bugs import plant
from tests.stacks.promises import Run, each_promise
from tests.stacks.states import torch_state

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Support for Transformers < 5", FutureWarning)
    from peft import LoraConfig, get_peft_model

# Its successor in transformers 5 is not in version 4.
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is:FutureWarning")

CHECKPOINTS = {
    "plain": None,
    "checkpointed": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
}


def loss(model, batch):
    return model(**batch).loss


def logits(model, batch):
    return model(**batch).logits


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    value = loss(model, batch)
    value.backward()
    optimizer.step()
    return value.detach()


class Lora(Run):
    upstream = "v_proj.lora_A"

    def __init__(self, bug, checkpoints):
        base, self.batch = ARCHITECTURES["llama"].build(use_cache=False)
        if checkpoints:
            base.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpoints)
            base.enable_input_require_grads()
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=4,
            target_modules=["q_proj", "v_proj"],
            lora_dropout=0.1,
            # By default B starts at zero, and so does the gradient of A.
            init_lora_weights=False,
        )
        self.model = get_peft_model(base, config).train()
        plant(bug, base.model.layers[0].self_attn.v_proj.lora_A["default"])
        self.optimizer = torch.optim.AdamW(p for p in self.model.parameters() if p.requires_grad)

    def step(self):
        return train_step, self.model, self.optimizer, self.batch

    def forward(self):
        # One adapter moves an untrained loss too little for lost digits to show in it.
        return logits, self.model, self.batch

    def state(self):
        return torch_state(self.model, self.optimizer)


@pytest.mark.sweep("kind")
@each_promise
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_lora_is_diagnosed(kind, assert_promise):
    assert_promise(partial(Lora, checkpoints=CHECKPOINTS[kind]))
