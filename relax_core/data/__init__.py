"""From files to checked rows, and the order in which they are trained."""
