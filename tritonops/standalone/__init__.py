"""An imported model's inference as a C++ program on the CUDA driver API, for `tritonops emit`. Internal.

From first to last:

    tracing       the inference as a tape of nothing but our launches, and the constants that they read
    memory        where each buffer of that tape lies on the GPU, and the file of weights
    parameters    a launch's operands as the driver takes them
    writing       plan.h, which lists all that, beside the fixed files of template/
"""
