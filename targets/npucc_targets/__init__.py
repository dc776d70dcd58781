"""The chips that npucc compiles for: one TOML file each, with constraints and a cost model."""
