"""Operations that call compiled code: cuDNN attention, Pallas kernels, and foreign calls."""

from jaxshard.rules.kernels import cudnn, foreign, mosaic_gpu, pallas, partitioned  # noqa: F401
