"""From a schedule to JAX code, and what each of XLA's back ends needs on the way."""
