"""`check_training` on a fine-tune of a pretrained language model, with real text."""

import pytest
import torch
import transformers

from tests.checks.training.programs import checked

pytestmark = pytest.mark.filterwarnings("ignore")
NAME = "distilbert/distilgpt2"
TEXTS = [
    "A print can change the result of a compiled function, and so can a cast.",
    "Padding is easy to predict.",
    "Each position is scored on the token that comes next.",
]


def fine_tune(bug):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch["input_ids"]
    if bug != "padding in loss":
        labels = labels.masked_fill(batch["attention_mask"] == 0, -100)
    if bug == "shifted labels":
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).train().requires_grad_(False)
    last_block = model.transformer.h[-1].requires_grad_()
    optimizer = torch.optim.AdamW(last_block.parameters(), 1e-4)
    for _ in range(5):
        if bug != "stale gradients":
            optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
    with torch.no_grad():
        model.train(bug == "wrong mode")(**batch, labels=labels)
    return last_block


def test_a_healthy_fine_tune_is_ok():
    report = checked(fine_tune, None)
    assert report.ok, report
    assert {"leaked target", "padding in loss", "wrong mode"} <= set(report.looked_for)


@pytest.mark.parametrize(
    "bug", ["padding in loss", "shifted labels", "stale gradients", "wrong mode"]
)
def test_a_planted_bug_is_the_only_finding(bug):
    assert [finding.kind for finding in checked(fine_tune, bug).findings] == [bug]
