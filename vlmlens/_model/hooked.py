"""`HookedVLM`: what a researcher calls. It holds a decoder, a vision tower, and the board of their hooks."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedRootModule

from vlmlens._conversion import default_device_set_aside, plain, tensor
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.images import ImageLike
from vlmlens._inputs.messages import Prompt, conversations
from vlmlens._inputs.pictures import preprocessing_of
from vlmlens._inputs.prompts import Prompter
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.template import THINKING
from vlmlens._inputs.videos import VideoLike
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._model.adapter import adapter_of, is_tested, one_tile_adapter, refusing
from vlmlens._model.checksums import adapter_states, config_settings, digest, users_hooks, weights_digest
from vlmlens._model.config import Config, check_supported
from vlmlens._model.decoder.decoder import Decoder
from vlmlens._model.decoder.weights import bias, embedding_table, matrix
from vlmlens._model.devices import Placement, autocast_dtype
from vlmlens._model.feature_store import FeatureStore
from vlmlens._model.generation import Ending, Sampling
from vlmlens._model.hooks.board import HookBoard, OpenEdit, attached
from vlmlens._model.hooks.cache import Cache
from vlmlens._model.hooks.points import Hook, Names, matching
from vlmlens._model.hooks.tower import Tower
from vlmlens._model.loading import drop_capturing_hooks, load, unwrapped
from vlmlens._model.parity import prove
from vlmlens._model.quantized import make_usable
from vlmlens._model.running import Backward, cached_generation, cached_run, generated_tokens, plain_run
from vlmlens._work.fingerprint import UnknownContentError
from vlmlens._work.sharing import shareable

Logits = Float[Tensor, "batch pos vocab"]
Images = ImageLike | Sequence[Any] | None


@runtime_checkable
class Table(Protocol):
    """A `Task`, as the model sees it."""

    def _prepared(self, prompter: Prompter) -> Inputs: ...


class HookedVLM(HookedRootModule):
    """A vision-language model with TransformerLens's hook points, the same in every family."""

    def __init__(self, hf: Any, processor: Any) -> None:
        super().__init__()
        check_supported(hf.config)
        make_usable(hf)
        with refusing(hf.config):
            self.adapter = adapter_of(hf.config)(hf.eval(), processor)
            self.vision = Tower(self.adapter)
            self.decoder = Decoder(self.adapter)
        # Registered here too, so that hooks and weights have TransformerLens's names.
        self.embed = self.decoder.embed
        self.hook_embed = self.decoder.hook_embed
        self.rotary = self.decoder.rotary
        self.blocks = self.decoder.blocks
        self.ln_final = self.decoder.ln_final
        self.unembed = self.decoder.unembed
        self.original_model = hf
        self._layout_settings = config_settings(hf.config, with_text=False)
        name = hf.config.name_or_path
        self._name = Path(name).resolve().name if name and (os.path.isabs(name) or os.path.isdir(name)) else name
        self._vocabularies: dict[int, Vocabulary] = {}
        self._template_options: dict[str, Any] = {}
        self.setup()
        self.eval()
        if not is_tested(hf.config):
            with refusing(hf.config):
                prove(self)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
        **model_kwargs: Any,
    ) -> Self:
        """Load safetensors weights, or a PEFT adapter with its base model, by Hub name or from a folder.

        The weights are frozen. A checkpoint that lacks any of them is refused.

        Args:
            name: A Hub name or a folder.
            dtype: By default float32 on a CPU, and the checkpoint's own elsewhere.
            device_map: Where each layer goes, as transformers takes it.
            processor_kwargs: Options for the processor, such as `max_pixels`.
            device: "cuda", "cuda:N", "mps", "cpu", or "auto" to spread the model. By default a GPU, if there is one.
            **model_kwargs: Passed to transformers, such as `revision` or `quantization_config`.
        """
        placement = Placement.of(device, device_map, dtype, model_kwargs.pop("torch_dtype", None))
        return cls(*load(name, placement, processor_kwargs or {}, model_kwargs))

    @classmethod
    def from_hf(cls, hf_model: Any, processor: Any) -> Self:
        """Adopt a loaded transformers or PEFT model. It shares its weights and is put in eval mode."""
        return cls(unwrapped(hf_model), processor)

    def setup(self) -> None:
        """Name the hook points. TransformerLens's version would also write on the adopted modules."""
        self.mod_dict = dict(self.named_modules())
        called = {name: module for name, module in self.mod_dict.items() if not name.startswith("original_model")}
        self.board = HookBoard(called)
        self.hook_dict = self.board.points

    @property
    def cfg(self) -> Config:
        """The model's sizes, and its present device and dtype."""
        largest = self.decoder.largest_sizes
        n_vision_heads, d_vision = self.adapter.tower_shape()
        return Config(
            model_name=self.original_model.config.name_or_path,
            family=self.original_model.config.model_type,
            n_layers=len(self.blocks),
            n_heads=largest.n_heads,
            n_key_value_heads=largest.n_key_value_heads,
            d_head=largest.d_head,
            d_model=self.unembed.in_features,
            d_mlp=largest.d_mlp,
            d_vocab=self.unembed.out_features,
            n_vision_layers=len(self.vision.blocks),
            n_vision_heads=n_vision_heads,
            d_vision=d_vision,
            device=self.decoder.device,
            dtype=self.decoder.dtype,
            layers=self.decoder.sizes,
            d_vision_mlp=self.vision.d_mlp,
            normalization_type="LN" if self.decoder.ends.centers else "RMS",
            parallel_attn_mlp=self.blocks[0].layer.is_parallel,
        )

    @property
    def device(self) -> torch.device:
        """The device of the embeddings."""
        return self.decoder.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the decoder computes in."""
        return self.decoder.dtype

    @property
    def processor(self) -> Any:
        """The transformers processor."""
        return self.adapter.processor

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self.processor.tokenizer

    @property
    def _prompter(self) -> Prompter:
        size = len(self.tokenizer.added_tokens_decoder)
        if size not in self._vocabularies:  # tokens can be added after loading
            self._vocabularies = {size: Vocabulary.of(self.tokenizer)}
        vocabulary = self._vocabularies[size]
        config = self.original_model.config
        signature = digest(config.model_type, self._layout_settings, vocabulary.digest)
        return Prompter(self.adapter, vocabulary, signature, self._template_options)

    def thinking(self) -> Self:
        """The same model, hooks and weights, with prompts that let it think before it answers."""
        view = copy.copy(self)
        view._template_options = {THINKING: True}
        return view

    def without_splitting(self) -> Self:
        """The same model, hooks and weights, preparing each image as one tile where the processor can."""
        view = copy.copy(self)
        view.adapter = one_tile_adapter(self.adapter)
        return view

    @default_device_set_aside
    def prepare(
        self,
        text: Prompt | Sequence[Prompt] | Table,
        images: Images = None,
        *,
        prefill: str | Sequence[str | None] | None = None,
        videos: VideoLike | Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Inputs:
        """Put images, videos and text into the model's own chat template.

        Args:
            text: The user's turn, or transformers chat messages; a list or column of either makes a batch. A
                `Task` gives all its rows, with their pictures, prefills and boxes.
            images: Anything that `load_image` reads, or a list of such, placed before the text. For a batch:
                one such entry a row, or a single image for all rows.
            prefill: The opening of the model's own turn; one, or one a row. A trailing space is left for the
                answer's first token.
            videos: Anything that `load_video` reads or returns, or a list of such, placed after the images. For
                a batch: one such entry a row, or a single video for all rows.
            chat_template_kwargs: Options for the chat template. A reasoning model answers at once, unless these have
                `"enable_thinking": True`.
        """
        prompter = replace(self._prompter, template_options={**self._template_options, **(chat_template_kwargs or {})})
        if isinstance(text, Table):
            if not (images is None and prefill is None and videos is None):
                raise ValueError("A task has its own pictures and prefills, so `prepare` takes it alone.")
            return text._prepared(prompter)
        return prompter.prepare(conversations(text, images, prefill, videos))

    @default_device_set_aside
    @shareable
    def encode(self, inputs: Inputs, *, store: FeatureStore | None = None) -> Inputs:
        """Run the vision tower once on each distinct image, and return inputs that keep its output.

        If the tower changes afterwards, the images are encoded again when they are used. With a `store`, features
        are read from disk where it has them, and added to it where it does not.
        """
        self._check_inputs(inputs)
        if hooked := self._on_the_tower():
            raise ValueError(f"Encoding would pass over {hooked[0]} in the tower; run unencoded inputs instead.")
        self.decoder.check_ready()
        return self.vision.encode(inputs, self.device, store=store)

    @default_device_set_aside
    def forward(self, inputs: Inputs) -> Logits:
        """Logits at every position."""
        self._check_inputs(inputs)
        return plain_run(self, inputs)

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

    @default_device_set_aside
    def run_with_cache(
        self,
        inputs: Inputs,
        *,
        names_filter: Names | None = None,
        pos_slice: Where | None = None,
        device: torch.device | str | None = None,
        remove_batch_dim: bool = False,
        backward: Backward | None = None,
    ) -> tuple[Logits, Cache]:
        """One run, with its activations in a `transformer_lens.ActivationCache`.

        A cache that cannot fit in memory is refused before the run.

        Args:
            inputs: What `prepare` or `encode` returned.
            names_filter: A hook name, a list or a predicate. By default, all but those made only on request.
            pos_slice: Keep only these positions of the decoder's activations (queries, for attention).
            device: Where to keep the activations.
            remove_batch_dim: Drop the batch axis of a one-row batch.
            backward: A metric, or a function of the logits. The gradients of its sum are kept as `NAME_grad`.
        """
        self._check_inputs(inputs)
        logits, cache = cached_run(self, inputs, names_filter, pos_slice, device, backward)
        return logits, cache.remove_batch_dim(len(inputs)) if remove_batch_dim else cache

    @default_device_set_aside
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
        """Each row's new text, with its leading space and without special tokens. Hooks and edits apply.

        Greedy unless `temperature` is above 0; then `seed` fixes a row's sample in any batch. A row ends at the model's
        own stop tokens, or before any string in `stop`. `use_cache=False` reruns all tokens at each step.
        """
        self._check_inputs(inputs)
        ending = Ending.of(self, stop)
        choose = Sampling.of(inputs, temperature, top_k, top_p, seed).for_rows(inputs)
        tokens = generated_tokens(self, inputs, max_new_tokens, ending, choose, use_cache=use_cache)
        return [ending.text(row) for row in tokens]

    @default_device_set_aside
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

        `cache.inputs` holds that sequence, each row up to its own end and padded on the left. In it,
        `at.generated` finds the new tokens and `at.end` the token that predicted the row's last one.
        """
        self._check_inputs(inputs)
        ending = Ending.of(self, stop)
        return cached_generation(
            self, inputs, names_filter, device, max_new_tokens, ending, Sampling.of(inputs, **sampling).for_rows(inputs)
        )

    def add_hook(self, name: Names, hook: Hook, dir: str = "fwd", *args: Any, **options: Any) -> None:
        """As in TransformerLens, but a name or filter that matches nothing is an error."""
        for found in matching(name, self.hook_dict):
            super().add_hook(found, hook, dir, *args, **options)

    @contextmanager
    def hooks(
        self,
        fwd_hooks: Iterable[tuple[Names, Hook]] = (),
        bwd_hooks: Iterable[tuple[Names, Hook]] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Keep `fn(tensor, hook)` hooks on inside a `with` block. Afterwards only these are removed."""
        forward = self.board.resolved(fwd_hooks)
        backward = self.board.resolved(bwd_hooks)
        try:
            with (
                attached(forward, "fwd", keep=not reset_hooks_end),
                attached(backward, "bwd", keep=not reset_hooks_end),
            ):
                yield self
        finally:
            if clear_contexts:
                self.clear_contexts()

    @contextmanager
    def edited(self, *edits: OpenEdit) -> Iterator[Self]:
        """Apply edits to every run, generation and sweep inside a `with` block.

        A run that an edit patches from is made under the edits and hooks that were on when the block was entered.
        """
        with self.board.opened([edit._fetched(self) for edit in edits]):
            yield self

    def raw_hooks(self) -> list[str]:
        """Where forward hooks are attached, through TransformerLens or through torch."""
        return self.board.raw_hooks()

    @property
    def edits(self) -> list[OpenEdit]:
        """The edits of the `edited` blocks that are open."""
        return self.board.edits

    def _on_the_tower(self) -> list[str]:
        """The hooks and open edits that need the tower to run."""
        return self.vision.hooked() + [str(edit) for edit in self.edits if edit._touches_tower]

    def _encoded_if_possible(self, inputs: Inputs) -> Inputs:
        """`inputs` with their images encoded, unless a hook or an edit needs the tower to run."""
        return inputs if self._on_the_tower() else self.encode(inputs)

    def _check_inputs(self, inputs: Inputs) -> None:
        if not isinstance(inputs, Inputs):
            raise TypeError(
                f"This takes what `model.prepare` returns, not {type(inputs).__name__}. Prepare a task, or text with "
                "its images; bare tokens would leave the images behind. Pairs hold their rows as `base` and `source`."
            )
        if {row.prepared_for for row in inputs.rows} != {self._prompter.signature}:
            raise ValueError(
                "These inputs were prepared by another model, or before the tokenizer changed; "
                "call this model's `prepare`."
            )

    @property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        """Each token's embedding."""
        return embedding_table(self.embed)

    @property
    def W_U(self) -> Float[Tensor, "d_model vocab"]:
        """The unembedding matrix."""
        return matrix(self.unembed, self.dtype)

    @property
    def b_U(self) -> Float[Tensor, " vocab"]:
        """The unembedding's bias, which is zero in most models."""
        return bias(self.unembed, self.dtype)

    def to_single_token(self, text: str) -> int:
        """The id of exactly this text, leading space included. Metrics tokenise in context instead."""
        for context in ("\n", "a"):
            tokens = self._prompter.vocabulary.encode_after(context, plain(text))
            if len(tokens) == 1:
                return tokens[0]
        raise ValueError(f"{text!r} is not a single token.")

    def tokens_to_residual_directions(self, tokens: str | int | Tensor) -> Float[Tensor, "... d_model"]:
        """Unembedding directions with the final norm's gain folded in, so that attributions sum."""
        ids = tensor(self.to_single_token(tokens) if isinstance(tokens, str) else plain(tokens))
        directions = self.W_U.T[ids.squeeze() if ids.numel() == 1 else ids]
        return self.ln_final.centered(directions * self.ln_final.w.to(directions.device))

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases before `layer`, as TransformerLens's decompositions need it."""
        biases = [block.attn.b_O for block in self.blocks[: layer + 1 if mlp_input else layer]]
        if include_mlp_biases:
            biases += [block.mlp.b_out for block in self.blocks[:layer]]
        zero = torch.zeros_like(self.ln_final.w)
        return sum((term.to(zero.device) for term in biases), zero)

    def _get_block_variant_bias(self, block: Any) -> Float[Tensor, " d_model"]:
        """TransformerLens asks for this where a norm follows attention."""
        return block.attn.b_O

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch's `to`, `half`, `cuda` and the like all come here."""
        super()._apply(convert, recurse)
        self.decoder.frequencies.restore()
        return self

    def _fingerprinted(self) -> list[Any]:
        modules = list(self.original_model.modules())
        if self.raw_hooks() or any(map(users_hooks, modules)):
            raise UnknownContentError
        settings = digest(config_settings(self.original_model.config, with_text=True), autocast_dtype(self.device))
        stop_tokens = self.original_model.generation_config.eos_token_id
        prompts = preprocessing_of(self.adapter, alone=True), self.processor.chat_template, self._prompter.signature
        return [
            weights_digest(modules),
            adapter_states(modules),
            settings,
            stop_tokens,
            prompts,
            self._template_options,
            self.edits,
        ]

    def __getstate__(self) -> dict[str, Any]:
        drop_capturing_hooks(self.original_model)
        return super().__getstate__()

    def __repr__(self) -> str:
        cfg = self.cfg
        return (
            f"HookedVLM({cfg.model_name!r}, {cfg.family}, {cfg.n_layers} layers × {cfg.n_heads} heads, "
            f"d_model {cfg.d_model}, {str(cfg.dtype).removeprefix('torch.')} on {cfg.device})"
        )
