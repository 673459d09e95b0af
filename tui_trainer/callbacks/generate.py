"""Text from the model's own `generate`, now and then."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tui_trainer import Run
from tui_trainer.builtin.arguments import as_list, require
from tui_trainer.callbacks.arguments import Recurring, refusal


class Generate(Recurring):
    """Logs what the model makes of each prompt, as the samples KEY/1, KEY/2, ...

    `tokenizer` has `encode(text)` and `decode(ids)`. Other keywords go to the model's `generate`.
    """

    def __init__(
        self,
        prompts: str | Sequence[str],
        tokenizer: Any,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        **options: Any,
    ) -> None:
        self._prompts: list[str] = as_list(prompts)
        are_texts = self._prompts and all(isinstance(prompt, str) for prompt in self._prompts)
        require("prompts", prompts, are_texts, "text or a list of texts")
        if not all(callable(getattr(tokenizer, name, None)) for name in ("encode", "decode")):
            raise ValueError(
                f"tokenizer must be an object with encode(text) and decode(ids), not {tokenizer!r:.60}"
            )
        if every_steps is None and every_epochs is None:
            raise ValueError("give every_steps or every_epochs")
        super().__init__(every_steps, every_epochs)
        self._tokenizer, self._options = tokenizer, options
        self._encoded = [self._encode(prompt) for prompt in self._prompts]
        self._faults: set[type] = set()  # those that were warned of

    def start(self, run: Run) -> None:
        """A trial, so that a wrong keyword or too long a prompt is refused before any training."""
        if not callable(getattr(run.model, "generate", None)):
            raise refusal(run, f"the model, a {type(run.model).__name__}, has no method `generate`")
        if run.step == 0:
            try:
                self._decode(self._generate(run, max(self._encoded, key=len))[0])
            except Exception as error:
                raise refusal(run, _fault(error)) from error

    def _act(self, run: Run) -> None:
        for number, (prompt, ids) in enumerate(zip(self._prompts, self._encoded, strict=True), 1):
            try:
                texts = list(self._texts(run, prompt, ids))
            except Exception as error:  # a sample is not worth a run
                if type(error) not in self._faults:
                    self._faults.add(type(error))
                    run.warn(str(refusal(run, f"no sample at step {run.step}, as {_fault(error)}")))
                continue
            for index, (given, made) in enumerate(texts, 1):
                name = f"{run.callback_name}/{number}" + (f".{index}" if len(texts) > 1 else "")
                run.log_sample(name, made, prompt=given)

    def _texts(self, run: Run, prompt: str, ids: list[int]) -> Iterator[tuple[str, str]]:
        """For each sequence: what the model was given, and what it made."""
        for sequence in self._generate(run, ids):
            if sequence[: len(ids)] != ids:  # an encoder-decoder answers, where others continue
                yield f"{prompt}\n", self._decode(sequence)
                continue
            # Decoded alone, the new tokens could lose the blank before them.
            given, whole = self._decode(ids), self._decode(sequence)
            yield (given, whole[len(given) :]) if whole.startswith(given) else ("", whole)

    def _generate(self, run: Run, ids: list[int]) -> list[list[int]]:
        """One prompt at a time, so that none needs padding."""
        model: Any = run.model
        inputs = torch.tensor([ids], device=run.device)
        with run.evaluating(), run.autocast():
            if (config := getattr(model, "generation_config", None)) is None:
                made = model.generate(inputs, **self._options)
            else:  # Hugging Face's, which complains at each call that lacks a mask or a pad token
                usual = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs)}
                if config.pad_token_id is None and (ends := as_list(config.eos_token_id)):
                    usual["pad_token_id"] = ends[0]
                made = model.generate(**usual | self._options)
        sequences: list[list[int]] = torch.atleast_2d(getattr(made, "sequences", made)).tolist()
        return sequences

    def _encode(self, prompt: str) -> list[int]:
        try:
            ids = [int(token) for token in self._tokenizer.encode(prompt)]
        except Exception as error:
            raise ValueError(f"the prompt {prompt!r:.60} cannot be encoded: {error!r}") from error
        if not (ids := ids or as_list(getattr(self._tokenizer, "bos_token_id", None))):
            raise ValueError(f'the prompt {prompt!r} has no token to start from; try "\\n"')
        return ids

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True} if hasattr(self._tokenizer, "all_special_ids") else {}
        return str(self._tokenizer.decode(ids, **options))


def _fault(error: Exception) -> str:
    return f"generating failed with {type(error).__name__}: {error}"
