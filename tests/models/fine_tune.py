"""Fine-tunes a published encoder, and a LoRA adapter on a published decoder, on two devices beside eager PyTorch.

Dropout is off, since the two draw other random numbers.
"""

import copy
from collections.abc import Callable
from typing import Any

import peft
import tg
import torch
import transformers

STEPS = 50
TOLERANCE = 1e-3
THINGS = ["film", "meal", "book", "hotel", "concert", "journey", "lecture", "garden"]
OPINIONS = [["dreadful", "dull and far too long", "a waste of money"], ["wonderful", "a real joy", "well worth it"]]


def batch(tokenizer: Any) -> dict[str, torch.Tensor]:
    labels = torch.randint(2, (4,))
    texts = [f"The {THINGS[torch.randint(8, ())]} was {OPINIONS[label][torch.randint(3, ())]}." for label in labels]
    return {**tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt"), "labels": labels}


def loss_fn(model: torch.nn.Module, **inputs: torch.Tensor) -> torch.Tensor:
    return model(**inputs).loss


def agrees(name: str, model: torch.nn.Module, draw: Callable[[], dict[str, torch.Tensor]], rate: float) -> bool:
    eager = copy.deepcopy(model.eval())
    optimizer, reference = (torch.optim.AdamW(each.parameters(), rate) for each in (model, eager))
    step = tg.compile_training(model, loss_fn, optimizer, (), draw(), topology="cpu:2", spread=True, clip_grad_norm=1)
    losses = []
    for _ in range(STEPS):
        inputs = draw()
        reference.zero_grad()
        expected = loss_fn(eager, **inputs)
        expected.backward()
        torch.nn.utils.clip_grad_norm_(eager.parameters(), 1)
        reference.step()
        losses.append([step(**inputs).item(), expected.item()])
    own, theirs = torch.tensor(losses).T
    error = (own - theirs).abs().max().item()
    print(f"{name}: the loss goes from {own[0]:.3f} to {own[-1]:.3f}, within {error:.1e} of eager PyTorch's")
    return bool(error <= TOLERANCE and own[-1] < own[0] and len(step.plan.report()["devices"]) == 2)


def encoder() -> bool:
    source = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=2)
    return agrees("MiniLM-L6", model, lambda: batch(tokenizer), 5e-5)


def adapter() -> bool:
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="right")
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_cache=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

    def draw() -> dict[str, torch.Tensor]:
        inputs = batch(tokenizer)
        return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}

    return agrees("LoRA on SmolLM2-135M", model, draw, 5e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    raise SystemExit(not all([encoder(), adapter()]))
