"""`HookedVLM`: what a researcher calls."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.images import ImageLike
from vlmlens.inputs.messages import Prompt, conversations
from vlmlens.inputs.prompts import Prompter, without_splitting
from vlmlens.inputs.selectors import Where
from vlmlens.model.adapter import UnsupportedModelError
from vlmlens.model.cache import Cache, Keeper, names_to_cache
from vlmlens.model.generation import Generated, chooser, continue_from
from vlmlens.model.hook_points import Hook, Names
from vlmlens.model.hookable import Hookable
from vlmlens.model.loading import load
from vlmlens.model.span import Past

Logits = Float[Tensor, "batch pos vocab"]
Images = ImageLike | Sequence[Any] | None


class HookedVLM(Hookable):
    """A vision-language model with TransformerLens's hook points, the same in every family."""

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        **model_kwargs: Any,
    ) -> Self:
        """Load safetensors weights by Hub name or from a folder, frozen.

        `dtype` is float32 on a CPU and the checkpoint's own elsewhere, unless given. `model_kwargs`, such
        as `revision` or `quantization_config`, go to transformers.
        """
        return cls(*load(name, dtype, device_map, processor_kwargs or {}, model_kwargs))

    @classmethod
    def from_hf(cls, hf_model: Any, processor: Any) -> Self:
        """Adopt a loaded transformers or PEFT model. It shares its weights and is put in eval mode."""
        if hasattr(hf_model, "get_base_model"):
            peft = hf_model.active_peft_config
            if peft.is_prompt_learning or peft.is_adaption_prompt or getattr(peft, "alora_invocation_tokens", None):
                raise UnsupportedModelError(f"{peft.peft_type} changes more than linear layers, as LoRA does.")
            hf_model = hf_model.get_base_model()
        return cls(hf_model, processor)

    @property
    def processor(self) -> Any:
        """The transformers processor."""
        return self.adapter.processor

    @property
    def prompter(self) -> Prompter:
        config = self.original_model.config
        window = getattr(config.get_text_config(), "sliding_window", None)
        return Prompter(self.adapter, config.image_token_id, window)

    def without_splitting(self) -> Self:
        """The same model, hooks and weights, preparing each image as one tile where the processor can."""
        view = copy.copy(self)
        view.adapter = type(self.adapter)(self.original_model, without_splitting(self.processor))
        return view

    def prepare(
        self,
        text: Prompt | Sequence[Prompt],
        images: Images = None,
        *,
        prefill: str | Sequence[str | None] | None = None,
    ) -> Inputs:
        """Put images and text into the model's own chat template.

        Args:
            text: The user's turn, or transformers chat messages; a list of either makes a batch.
            images: A path, PIL image or array, or a list of them, placed before the text. For a batch:
                one such entry a row, or a single image for all rows.
            prefill: The opening of the assistant's turn; one, or one a row. Trailing spaces are dropped.
        """
        return self.prompter.prepare(conversations(text, images, prefill))

    def encode(self, inputs: Inputs) -> Inputs:
        """Run the vision tower once on each distinct image, and return inputs that keep its output."""
        self.check_inputs(inputs)
        if hooked := self.vision.hooked() + [str(edit) for edit in self.edits if edit.touches_tower]:
            raise ValueError(f"Encoding would pass over {hooked[0]} in the tower; run unencoded inputs instead.")
        return self.vision.encode(inputs, self.cfg.device, progress=True)

    def forward(self, inputs: Inputs) -> Logits:
        """Logits at every position."""
        with self.running(inputs):
            embedded = self.embed_inputs(inputs)
            return self.all_logits(self.ln_final(self.run_blocks(embedded.embeddings, embedded.span())))

    def run_with_hooks(
        self,
        inputs: Inputs,
        *,
        fwd_hooks: Iterable[tuple[Names, Hook]] = (),
        bwd_hooks: Iterable[tuple[Names, Hook]] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Logits:
        """One run with `fn(tensor, hook)` hooks. Backward hooks fire when its result is differentiated."""
        with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts):
            return self(inputs)

    def run_with_cache(
        self,
        inputs: Inputs,
        *,
        names_filter: Names | None = None,
        pos_slice: Where | None = None,
        device: torch.device | str | None = None,
        remove_batch_dim: bool = False,
        backward: Callable[[Logits], Tensor] | None = None,
    ) -> tuple[Logits, Cache]:
        """One run, with its activations in a `transformer_lens.ActivationCache`.

        Args:
            inputs: What `prepare` or `encode` returned.
            names_filter: A hook name, a list or a predicate. By default, all but `hook_result`.
            pos_slice: Keep only these positions of the decoder's activations (queries, for attention).
            device: Where to keep the activations.
            remove_batch_dim: Drop the batch axis of a one-row batch.
            backward: A scalar function of the logits, whose gradients are kept as `NAME_grad`.
        """
        self.check_inputs(inputs)
        names = names_to_cache(names_filter, self.hook_dict, inputs)
        values, gradients = Keeper(inputs, pos_slice, device), Keeper(inputs, pos_slice, device, "_grad")
        with (
            self.hooks([(names, values)], [(names, gradients)] if backward else []),
            torch.set_grad_enabled(backward is not None or torch.is_grad_enabled()),
        ):
            logits = self(inputs)
            if backward:
                backward(logits).backward()
        cache = Cache(values.latest() | gradients.latest(), self, inputs if pos_slice is None else None)
        return logits, cache.remove_batch_dim(len(inputs)) if remove_batch_dim else cache

    def generate(
        self,
        inputs: Inputs,
        *,
        max_new_tokens: int = 32,
        stop: str | Sequence[str] = (),
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        use_cache: bool = True,
    ) -> list[str]:
        """Each row's new text, without special tokens. Hooks and edits on the model apply.

        Greedy unless `temperature` is above 0; then `seed` fixes the sample. A row ends at the model's
        own stop tokens, or before any string in `stop`. `use_cache=False` reruns all tokens at each step.
        """
        choose = chooser(temperature, top_k, top_p, seed)
        return self._generate(inputs, max_new_tokens, use_cache, choose=choose, stop=stop).texts

    def generate_with_cache(
        self,
        inputs: Inputs,
        *,
        names_filter: Names | None = None,
        device: torch.device | str | None = None,
        max_new_tokens: int = 32,
        stop: str | Sequence[str] = (),
        **sampling: Any,
    ) -> tuple[list[str], Cache]:
        """`generate`, with the activations of the prompt and of each token fed back, as one sequence.

        `cache.inputs` holds that sequence, so `cache.inputs.select(at.generated)` finds the new columns.
        """
        self.check_inputs(inputs)
        keeper = Keeper(inputs, None, device)
        with self.hooks([(names_to_cache(names_filter, self.hook_dict, inputs), keeper)]):
            generated = self._generate(inputs, max_new_tokens, True, choose=chooser(**sampling), stop=stop)
        return generated.texts, Cache(keeper.joined(), self, inputs.extended(generated.tokens[:, :-1].tolist()))

    def with_room(self, inputs: Inputs, max_new_tokens: int) -> Inputs:
        """`inputs` with blank generated columns, so that selectors are resolved once for all steps.

        The last new token is never fed back, so it has no column.
        """
        self.check_inputs(inputs)
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        self.prompter.check_length(inputs.shape[1] + max_new_tokens)
        return inputs.extended([[0] * (max_new_tokens - 1)] * len(inputs))

    @torch.no_grad()
    def _generate(
        self, inputs: Inputs, max_new_tokens: int, use_cache: bool, *, choose: Any, stop: str | Sequence[str]
    ) -> Generated:
        whole, prompt = self.with_room(inputs, max_new_tokens), slice(0, inputs.shape[1])
        pasts = [Past() for _ in self.blocks] if use_cache else None
        stop = [stop] if isinstance(stop, str) else stop
        with self.running(whole):
            embedded = self.embed_inputs(whole)
            x = embedded.embeddings[:, prompt]
            return continue_from(self, embedded, x, prompt, pasts, choose=choose, stop=stop, progress=True)

    def __repr__(self) -> str:
        cfg = self.cfg
        return (
            f"HookedVLM({cfg.model_name!r}, {cfg.family}, {cfg.n_layers} layers × {cfg.n_heads} heads, "
            f"d_model {cfg.d_model}, {str(cfg.dtype).removeprefix('torch.')} on {cfg.device})"
        )
