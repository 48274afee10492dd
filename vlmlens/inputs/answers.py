"""An answer's tokens are those that it adds after this very prompt."""

from numbers import Integral

from vlmlens.inputs.rows import Row

Answer = str | int


def answer_tokens(row: Row, answer: Answer) -> list[int]:
    """Tokenise a word as the continuation of `row`, after a space where prose has one. An int is an id."""
    if isinstance(answer, Integral):
        if answer < 0:
            raise ValueError(f"A token id cannot be negative: {answer}.")
        return [int(answer)]
    if not isinstance(answer, str) or not answer.strip():
        raise ValueError(f"An answer is a word or a token id, not {answer!r}.")
    if len(row) > row.n_prompt:
        raise ValueError("Words are tokenised after the prompt, but this row goes on; give token ids.")
    joined = row.text[-1].isspace() or row.text[-1] in "([{/-“" or row.text.endswith((' "', " '"))
    attached = answer[0].isspace() or answer[0] in ".,;:!?)]}'"
    # Some tokenizers open every text with a space, so the answer is never tokenised alone.
    prompt, both = row.tokenizer(
        [row.text, row.text + ("" if joined or attached else " ") + answer], add_special_tokens=False
    )["input_ids"]
    if both[: len(prompt)] != prompt:
        raise ValueError(
            f"The answer {answer!r} merges with the prompt's last token ({row.text[-20:]!r}). "
            "End the prompt at a word boundary."
        )
    return both[len(prompt) :]
