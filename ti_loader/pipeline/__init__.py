"""Everything that touches a diffusers pipeline, its tokenizers and its text encoders.

The modules of this package share these terms:

- *Stock* means diffusers' or transformers' own class or method, as it is without ti_loader.
- A *slot* is one text encoder of a pipeline, together with its tokenizer.
- An *entry* is what one trigger stands for in one text encoder, and a *lexicon* is a searchable set of entries.
- The *token table* is an encoder's `nn.Embedding`. A loaded entry has a copy of its vectors in some of its *rows*.
- A *private id* is a token id far past the end of any token table. It stands for one vector without needing a row.
- A *recipe* says how a family of models, such as SDXL, turns its encoders' outputs into conditioning.
- A *plan* is a prompt as windows of ids and weights. A *window* is what CLIP reads in one pass.
- A *side* of a call is either its prompts or its negative prompts.
- A *tenant* is a shallow copy of a pipeline that has embeddings of its own.
- A *scope* is a `with` block whose embeddings only the current thread or task can see.
"""
