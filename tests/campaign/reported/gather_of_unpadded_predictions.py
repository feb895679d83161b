"""Each rank pads its evaluation batch to its own longest sentence, so the tensors in the gather all
differ in size. After huggingface/accelerate#167."""

from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "direct"
CULPRITS = []
ALSO_RIGHT = []


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    for _ in range(4):
        dist.all_reduce(torch.ones(256))
    lengths = [[9, 23, 14], [31, 6, 12], [17, 11, 8]][dist.get_rank()]
    sentences = [torch.ones(length, dtype=torch.int64) for length in lengths]
    predictions = torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True)
    gathered = [torch.empty_like(predictions) for _ in range(RANKS)]
    dist.all_gather(gathered, predictions)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
