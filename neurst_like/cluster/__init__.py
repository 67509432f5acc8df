"""Where this process stands in its job: environment in, frozen topology out."""
