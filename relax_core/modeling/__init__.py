"""Running a model on packed samples: what every backend and the embedded engine share."""
