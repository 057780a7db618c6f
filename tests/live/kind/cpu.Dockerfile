# In place of vLLM's image, for a cluster without GPUs. PyPI's torch would bring several GB of CUDA.
FROM condaforge/miniforge3:25.3.1-0
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
RUN conda install --yes pytorch-cpu && conda clean --all --yes
RUN pip install --no-cache-dir "transformers>=5" compressed-tensors requests
