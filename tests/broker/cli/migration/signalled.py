"""`python -m ... QUEUE SIGNAL ARGUMENTS...` runs `leveret`, and signals it at the worst moment.

That is when the first batch of the queue is stored, and not yet acknowledged.
"""

import os
import sys

from broker.cli import main
from broker.cli.backups.loading import QueueLoader

if __name__ == "__main__":
    queue, signal, *arguments = sys.argv[1:]
    load, pending = QueueLoader.load, {queue}

    async def load_and_signal(loader, *request):
        await load(loader, *request)
        if loader._queue.name in pending:
            pending.clear()
            os.kill(os.getpid(), int(signal))

    QueueLoader.load = load_and_signal
    main(arguments, "leveret")
