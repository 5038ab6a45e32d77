"""Plans a run from its config, builds its components, and manages its directory."""
