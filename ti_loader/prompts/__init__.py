"""Turns the text of a prompt into what the text encoders must run. It imports no PyTorch, transformers or diffusers.

The modules use these terms:

- A *trigger* is the text that stands for an embedding. It *fires* where it is found, and each such place is a *use*.
- An *entry* holds one embedding's vectors for one encoder, and a *lexicon* is a searchable set of entries.
- A *syntax* is one tool's rules for *markup*, such as the weight in `(words:1.2)`.
- A *window* is the tokens of one pass through an encoder: for CLIP, up to 75 between the start and end tokens.
- A *plan* is one prompt cut into windows of token ids and weights, for one encoder.
- A *recipe* says which outputs of which encoders a family of models reads. *States* are the hidden states.
- The *conditioning* is the result that the denoiser takes, such as `prompt_embeds`.
"""
