"""The real ROCm plugin on eight stand-in GPUs.

XLA's ROCm compiler, its runtime and jaxlib's Triton launcher are the real ones. `stand_in/` takes the place of HIP,
RCCL and the other libraries beneath them: it checks each launch against its code object and logs each call. No
kernel runs, so this shows neither results nor times.

    eval "$(python -m tests.rigs.rocm FOLDER)"
    glmjax generate hi --sharding tp8 --max-tokens 4
"""
