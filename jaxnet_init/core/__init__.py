"""The spec core: specs are described as one table of Params, which everything else reads."""
