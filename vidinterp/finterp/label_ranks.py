"""The label's rank among the logits, for scans whose records predate the column `label_rank`."""

from contextlib import suppress
from itertools import batched

import numpy as np
import pandas as pd

from vidinterp.errors import InputError
from vidinterp.finterp.metrics import TOP_K
from vidinterp.finterp.prefix_columns import compute_prefix_columns
from vidinterp.runs.run import ScanRun
from vidinterp.utils.concurrency import map_reads

_BATCH_SIZE = 500  # Records in memory at once. The ranks of one batch are too quick to cache.


def add_label_ranks(run: ScanRun) -> pd.DataFrame:
    """Return the prefixes of `run`, with `label_rank` if it has logits of over `TOP_K` classes.

    Only the records of videos with an incorrect prefix are read, and a large result is cached in
    the run by record checksum.
    """
    rows = run.prefixes
    if "label_rank" in rows or len(run.classes) <= TOP_K or not run.has_logits:
        return rows
    ranks = np.ones((len(run.finished), run.settings["steps"]), int)
    checksums = pd.Index([name.checksum for name in run.finished.values()], dtype=object)
    is_unknown = (rows["label"] != rows["predicted"]).to_numpy().reshape(ranks.shape).any(axis=1)
    with suppress(InputError):  # A damaged cache is rebuilt.
        if (cache := run.load_table("label_ranks")) is not None:
            cached = cache.drop_duplicates("checksum").set_index("checksum").reindex(checksums)
            is_cached = cached.notna().all(axis=1).to_numpy()
            ranks[is_cached], is_unknown = cached[is_cached], is_unknown & ~is_cached
    indices = np.flatnonzero(is_unknown)
    videos, labels = (rows[name].iloc[indices * ranks.shape[1]] for name in ("video", "label"))
    classes = np.array(run.classes)
    targets = labels.map({name: index for index, name in enumerate(run.classes)}).to_numpy()
    try:
        for batch in map(list, batched(range(len(indices)), _BATCH_SIZE)):
            logits = np.stack([*map_reads(run.logits, videos.iloc[batch].tolist())])
            columns = compute_prefix_columns(logits, targets[batch], classes)
            ranks[indices[batch]] = columns["label_rank"]
    except InputError:  # A record is damaged, and the other metrics do not need it.
        return rows
    if len(indices) > _BATCH_SIZE:
        run.save_tables(
            label_ranks=pd.DataFrame(ranks).add_prefix("step_").assign(checksum=checksums)
        )
    return rows.assign(label_rank=ranks.ravel())
