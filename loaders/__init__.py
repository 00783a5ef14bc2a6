"""Back ends that turn tokens into logits."""
