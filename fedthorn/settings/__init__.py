"""Every command's settings. Each field is a flag, a TOML key and a row of the manual."""
