"""Starts workers through Slurm. Pass the address that it prints as `dask=`, with `-j128`."""

import signal

from dask_jobqueue import SLURMCluster
from distributed import Security

with SLURMCluster(
    cores=16,
    processes=1,
    memory="64GB",
    walltime="01:00:00",
    job_extra_directives=["--gpus=1"],
    worker_extra_args=["--resources", "compiler=16,GPU=1", "--dashboard-address", "127.0.0.1:0"],
    security=Security(),
    scheduler_options={"port": 8786, "dashboard_address": "127.0.0.1:8787"},
) as cluster:
    cluster.scale(jobs=8)
    print(cluster.scheduler_address, flush=True)
    signal.pause()
