"""One module for each backend, named after it and imported on use. Each has three functions:

- `pack(engine)` gives data.
- `restore(saved, device)` gives the engine as it was built, or raises BuildError.
- `rebuild(saved, device)` builds it again for this machine, or raises BuildError.
"""
