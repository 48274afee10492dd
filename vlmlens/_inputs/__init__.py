"""Images, prompts, token layout and the `at` selectors."""
