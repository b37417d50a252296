"""Starting JAX on this machine, and how programs are compiled there."""
