"""What SGLang's servers import."""
