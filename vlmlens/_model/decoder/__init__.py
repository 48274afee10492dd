"""The one decoder that every family is converted to: a block, its parts, and what each token may attend to."""
