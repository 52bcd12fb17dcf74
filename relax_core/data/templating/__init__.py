"""What lies behind `relax_core.data.chat`: rendering with a chat template, tokenising and masking."""
