"""Fit one normaliser on all the ranks of a torch.distributed job.

    torchrun --standalone --nproc-per-node 2 examples/distributed_fit.py [FOLDER] [--output FILE]

Without a folder of images it makes some up. If this computer's name does not resolve, add
``--local-addr 127.0.0.1`` to torchrun's options.
"""

import argparse

import numpy as np
import torch.distributed as dist

import imgnorm
from imgnorm.distributed import merge_across_ranks


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit one normaliser on all the ranks.")
    parser.add_argument("folder", nargs="?", help="images, which every rank can read")
    parser.add_argument("--output", help="the JSON file to save the normaliser in")
    arguments = parser.parse_args()

    dataset: imgnorm.ImageFiles | np.ndarray
    if arguments.folder:
        dataset = imgnorm.ImageFiles(arguments.folder)
    else:
        dataset = np.random.default_rng(0).integers(0, 256, (101, 3, 32, 32), dtype=np.uint8)

    dist.init_process_group("gloo")  # for "nccl", call torch.cuda.set_device first
    rank, world_size = dist.get_rank(), dist.get_world_size()

    # DistributedSampler would repeat some images to even out the ranks. This takes each once.
    # For a torch Dataset, write Subset(dataset, range(rank, len(dataset), world_size)).
    shard = dataset[rank::world_size]

    # Unlike fit, partial_fit accepts a shard with no images.
    own = imgnorm.ZNormalizer(max_value="auto").partial_fit(shard)
    normalizer = merge_across_ranks(own)
    dist.destroy_process_group()

    if rank == 0:
        print(f"{normalizer.n_samples_seen_} images on {world_size} ranks")
        print(f"mean {normalizer.mean_}\nstd  {normalizer.std_}")
        if arguments.output:
            imgnorm.save(normalizer, arguments.output)


if __name__ == "__main__":
    main()
