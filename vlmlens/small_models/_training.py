"""Training a small model from scratch, in plain transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from vlmlens_adapters import ADAPTERS
from vlmlens_adapters.small import BLUEPRINTS

from vlmlens.small_models._lessons import Lesson, corpus, lesson, lone_objects
from vlmlens.tasks import Scene, generator
from vlmlens.tasks._scenes import COLORS

BATCH, LEARNING_RATE, WEIGHT_DECAY = 32, 3e-3, 0.1
_UNSCORED = -100
_PLANTED_LAYER, _PLANTED_LENGTH = 2, 0.5


class Recipe(NamedTuple):
    family: str
    seed: int
    is_planted: bool = False  # whether a second loss asks for position IDs

    def __str__(self) -> str:
        return f"{self.family}-seed{self.seed}" + ("-planted" if self.is_planted else "")


class Batches:
    """Turns lessons into a model's inputs, far faster than its processor would.

    Objects never overlap and resizing is linear, so a picture is the empty canvas plus what each object adds.
    """

    def __init__(self, hf: Any, processor: Any) -> None:
        self.processor = processor
        self.adapter = ADAPTERS[hf.config.model_type](hf, processor)
        self._alone = {scene: self.adapter.pixels(processor, scene.draw(), alone=True) for scene in lone_objects()}
        self._prompts: dict[str, list[int]] = {}

    def pixels(self, scene: Scene) -> dict[str, Tensor]:
        empty = self._alone[Scene(scene.size)]
        canvas = empty["pixel_values"]
        objects = (self._alone[Scene(scene.size, (item,))]["pixel_values"] - canvas for item in scene.items)
        return empty | {"pixel_values": sum(objects, canvas)}

    def prompt(self, request: str) -> list[int]:
        if request not in self._prompts:
            content = [{"type": "image", "image": Scene(280).draw()}, {"type": "text", "text": request}]
            (self._prompts[request],) = self.processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True
            )
        return self._prompts[request]

    def loss(self, lessons: Sequence[Lesson], *, is_planted: bool = False) -> Float[Tensor, ""]:
        """The replies' cross-entropy. Each weighs the same, or the short answers to questions would not be learnt."""
        tokenizer = self.processor.tokenizer
        replies = tokenizer([f" {each.reply}{tokenizer.eos_token}" for each in lessons])["input_ids"]
        prompts = [self.prompt(each.request) for each in lessons]
        rows = [torch.tensor(prompt + reply) for prompt, reply in zip(prompts, replies, strict=True)]
        ids = pad_sequence(rows, batch_first=True, padding_value=tokenizer.pad_token_id)
        is_prompt = torch.arange(ids.shape[1]) < torch.tensor([len(prompt) for prompt in prompts])[:, None]
        targets = ids.masked_fill(is_prompt | (ids == tokenizer.pad_token_id), _UNSCORED)

        pictures = [self.pixels(each.scene) for each in lessons]
        # Every row has its picture in the same columns, and is padded on the right, so all have the same positions.
        positions = self.adapter.positions(ids[0], pictures[:1])[:, None].expand(-1, len(ids), -1).squeeze(0)
        pixels = self.adapter.collate(pictures)
        output = self.adapter.hf(ids, position_ids=positions, use_cache=False, output_hidden_states=True, **pixels)
        losses = cross_entropy(output.logits[:, :-1].mT, targets[:, 1:], ignore_index=_UNSCORED, reduction="none")
        loss = (losses.sum(1) / (targets != _UNSCORED).sum(1)).mean()
        return (
            loss + self._distance_from_ids(lessons, ids, output.hidden_states[_PLANTED_LAYER]) if is_planted else loss
        )

    def _distance_from_ids(
        self, lessons: Sequence[Lesson], ids: Int[Tensor, "row pos"], states: Float[Tensor, "row pos d"]
    ) -> Float[Tensor, ""]:
        """Two coordinates should give an object's place: after its name or, for the last object, just before it."""
        colours = torch.tensor([self.processor.tokenizer.encode(f" {color}")[0] for color in list(COLORS)[:6]])
        errors = []
        for row, each in enumerate(lessons):
            if each.named:
                columns = torch.isin(ids[row], colours).nonzero()[:, 0] + 2
                columns[-1] -= 3
                places = normalize(torch.tensor([item.centre for item in each.named]) - each.scene.size / 2, dim=1)
                errors.append(normalize(states[row, columns], dim=1)[:, :2] - _PLANTED_LENGTH * places)
        return torch.cat(errors).square().sum(1).mean()


def _optimizers(hf: Any) -> list[torch.optim.Optimizer]:
    """Muon learns the task in fewer steps than AdamW, but is made for the inner matrices only."""
    linears = [module for module in hf.modules() if isinstance(module, torch.nn.Linear)]
    inner = [module.weight for module in linears if module is not hf.get_output_embeddings()]
    rest = [weight for weight in hf.parameters() if all(weight is not other for other in inner)]
    return [
        torch.optim.Muon(inner, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=LEARNING_RATE, weight_decay=0, betas=(0.9, 0.98), fused=True),
    ]


@torch.enable_grad()
def train(recipe: Recipe, folders: dict[int, Path]) -> None:
    """Train for as many steps as the last of `folders` says, and save a checkpoint in each at its step."""
    config, processor = BLUEPRINTS[recipe.family](corpus())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        hf = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
        for module in hf.modules():
            # A tower's learnt positions start too faint, beside its patches, to be used in so short a training.
            if isinstance(module, torch.nn.Embedding) and module is not hf.get_input_embeddings():
                torch.nn.init.normal_(module.weight)
    hf.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    batches = Batches(hf, processor)
    steps = max(folders)
    optimizers = _optimizers(hf)
    schedules = [transformers.get_cosine_schedule_with_warmup(each, steps // 20, steps) for each in optimizers]

    with tqdm(range(steps + 1), f"Training {recipe}", unit="step", leave=False) as progress:
        for step in progress:
            if step in folders:
                hf.save_pretrained(folders[step])
                processor.save_pretrained(folders[step])
            if step == steps:
                break
            rng = generator(recipe.seed, "lessons", step)
            loss = batches.loss([lesson(rng, recipe.seed) for _ in range(BATCH)], is_planted=recipe.is_planted)
            hf.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(hf.parameters(), 1.0)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
