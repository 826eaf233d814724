"""What yields logits: the bigram, the decoder, and logits that were given."""
