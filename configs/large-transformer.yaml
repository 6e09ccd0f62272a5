# For a deep transformer: three rows for each block, where the default has about a dozen.
# It fits the names of GPT-2 and Llama in transformers. watcher.layers lists what it selects in your model.

every: 100

# Attention logits and entropy in each block, and the load on its experts if it has any.
record: [activations, gradients, attention, routing]

# Each filter must match a layer, so names that differ between models share one regular expression.
include:
  # The residual stream after each block, and what attention and the MLP add to it.
  - 're:(^|\.)(h|layers|blocks)\.\d+(\.(attn|self_attn|mlp))?$'
  # The embeddings and the last norm. The head's logits are left out: they are the largest tensor of all.
  - 're:(^|\.)(wte|wpe|embed_tokens|ln_f|norm)$'

# A few features of a residual stream are far larger than the rest. More values and buckets show both.
histogram_values: 16384
bins: 96
