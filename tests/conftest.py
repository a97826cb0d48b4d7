import jax

# Eight host devices, whatever accelerators there are: the tests' meshes and tolerances assume them.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
