"""The GPU bundle: a folder that checks and times opreg's kernels on a machine without the compiler.

| Module | Does |
|---|---|
| `build`, `constructs` | make the folder. They stay at home, as do `tables` and `evidence/` |
| `case`, `cases/` | say what is timed |
| `run`, `sections` | go through the manifest, and do what each entry asks |
| `checks`, `races` | compare results, and times |
| `interop`, `shelf` | use opreg as PyTorch's and CuPy's users do, on programs built beforehand |
| `machines`, `warming` | the GPU or the emulator; and `torch.compile` in other processes |
| `tables` | turns results into the manual's tables |
| `evidence/` | counts what can be known without a GPU |
"""
