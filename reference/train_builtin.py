"""Trains the model built into the binary, on little stories that this script makes up."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from gguf_export import Type, export

FOLDER = Path(__file__).parent.parent / "fixtures" / "builtin"
END = "<|end|>"
STEPS, BATCH, LENGTH = 2500, 16, 96

ANIMALS = ["fox", "cat", "frog", "goat", "mouse", "crow", "bear", "duck", "hare", "wolf"]
MOODS = ["small", "clever", "sleepy", "brave", "curious", "quiet", "hungry", "kind"]
PLACES = ["river", "forest", "mill", "garden", "hill", "harbour", "bridge", "meadow"]
THINGS = ["key", "lamp", "map", "bell", "coin", "boat", "drum", "kite"]
COLOURS = ["red", "blue", "green", "golden", "silver", "white"]


def story(chance: random.Random) -> str:
    """Later sentences repeat earlier choices, so the model has to attend to them."""
    hero, friend = chance.sample(ANIMALS, 2)
    home, far = chance.sample(PLACES, 2)
    thing, count = chance.choice(THINGS), chance.randint(2, 9)
    middle = [
        f"The {hero} took the {thing} to the {far}, and met a {chance.choice(MOODS)} {friend}.",
        f"The {hero} walked for {count} days, and showed the {thing} to a {friend} by the {far}.",
    ]
    ending = [
        f"The {friend} and the {hero} carried the {thing} back to the {home}.",
        f'"What a fine {thing}!" said the {friend}, and the {hero} went home to the {home}.',
    ]
    return (
        f"Once upon a time, a {chance.choice(MOODS)} {hero} lived by the {home}. "
        f"One day the {hero} found a {chance.choice(COLOURS)} {thing}. "
        f"{chance.choice(middle)} {chance.choice(ending)} The end."
    )


def train_tokenizer(stories: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(stories, trainer)
    return tokenizer


def new_model(vocab_size: int) -> Any:
    """Every row is a multiple of 256 long, so that the K formats fit."""
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=vocab_size,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def train(model: Any, stories: list[list[int]], chance: random.Random) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 8e-4, total_steps=STEPS, pct_start=0.1
    )
    for step in range(STEPS):
        rows = [
            [token for tokens in chance.sample(stories, 4) for token in tokens][:LENGTH]
            for _ in range(BATCH)
        ]
        loss = model(input_ids=torch.tensor(rows), labels=torch.tensor(rows)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 250 == 249:
            print(f"step {step + 1}: loss {loss.item():.3f}")


def main() -> None:
    chance = random.Random(0)
    torch.manual_seed(0)
    stories = [story(chance) for _ in range(8000)]
    tokenizer = train_tokenizer(stories)
    model = new_model(tokenizer.get_vocab_size())
    train(model, [tokenizer.encode(text + END).ids for text in stories], chance)
    FOLDER.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
    export(model, tokenizer, FOLDER / "model.gguf", lambda _: Type.F16)
    print(f"wrote {model.num_parameters()} parameters; now run make_fixtures.py")


if __name__ == "__main__":
    main()
