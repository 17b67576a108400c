"""Sends CUDA tensors between processes. The argument names the scenario."""

import contextlib
import os
import signal
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
import torch.multiprocessing

import torch_pool

MIB = 1 << 20
context = torch.multiprocessing.get_context("spawn")


def start(function, *arguments, pool=True):
    os.environ["TORCH_POOL"] = "1" if pool else "0"
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def send(pipe, done):
    _padding = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    tensors = [torch.ones(size, dtype=torch.uint8, device="cuda") for size in (64 * MIB, 100)]
    tensors.append(torch.ones(1200 * MIB, dtype=torch.uint8, device="cuda"))
    with torch_pool.plain_memory():
        tensors.append(torch.ones(3 * MIB, dtype=torch.uint8, device="cuda"))
    pipe.send(tensors)
    # Pages move around the shared ones while the receiver works.
    churn = [torch.zeros(32 * MIB, dtype=torch.uint8, device="cuda") for _ in range(8)][::2]
    churn.append(torch.zeros(200 * MIB, dtype=torch.uint8, device="cuda"))
    assert done.wait(120)
    assert all(tensor.eq(2).all() for tensor in tensors)
    del tensors, churn, _padding
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 0


def receive(pipe, done):
    tensors = pipe.recv()
    assert all(tensor.add_(1).eq(2).all() for tensor in tensors)
    del tensors
    done.set()


def siblings():
    (here, there), done = context.Pipe(), context.Event()
    processes = [start(send, here, done), start(receive, there, done)]
    for process in processes:
        process.join()
    print([process.exitcode for process in processes])


def hold(pipe):
    _tensors = pipe.recv()
    pipe.send("received")
    pipe.recv()


def explained():
    """Of two tensors that were sent, the sender still has one."""
    here, there = context.Pipe()
    receiver = start(hold, there)
    torch_pool.enable()
    kept = torch.ones(8 * MIB, dtype=torch.uint8, device="cuda")
    here.send([kept, torch.ones(64 * MIB, dtype=torch.uint8, device="cuda")])
    here.recv()
    for owner in torch_pool.explain().owners:
        print(owner.kind, owner.bytes // MIB, owner.tensors)
    here.send("done")
    receiver.join()


def copy_each_turn(pipe):
    total = torch.zeros((), device="cuda")
    while tensors := pipe.recv():
        total += sum(tensor[-1] for tensor in tensors)
        del tensors
        pipe.send(total.item())


def turns():
    """The same pages are shared again with new contents, then moved, then given back."""
    here, there = context.Pipe()
    receiver = start(copy_each_turn, there)
    torch_pool.enable()
    expected = 0
    for turn, (count, size) in enumerate([(40, 3), (40, 3), (3, 90), (1, 1000), (40, 3)]):
        tensors = [torch.full((size * MIB // 4,), turn + 1.0, device="cuda") for _ in range(count)]
        here.send(tensors)
        expected += count * (turn + 1)
        assert here.recv() == expected
        del tensors
        torch.cuda.ipc_collect()
    before = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    print((torch.cuda.mem_get_info()[0] - before) // MIB)
    here.send([])
    receiver.join()
    assert receiver.exitcode == 0


def offer(pipe):
    tensor = torch.ones(MIB, device="cuda")
    pipe.send_bytes(ForkingPickler.dumps(tensor))
    pipe.recv()


def take(sender_has_pool, kill):
    here, there = context.Pipe()
    sender = start(offer, there, pool=sender_has_pool)
    torch.cuda.init()
    message = here.recv_bytes()
    if kill:
        sender.kill()
        sender.join()
    try:
        print(ForkingPickler.loads(message).mean().item())
    except RuntimeError as error:
        print(error)
    sender.kill()


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "gone"


def is_stopped(pid):
    return state_of(pid) == "T"


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    while not is_stopped(pid):
        time.sleep(0.001)
    try:
        yield
        assert is_stopped(pid)
    finally:
        os.kill(pid, signal.SIGCONT)


def stopped_sender():
    here, there = context.Pipe()
    sender = start(offer, there)
    torch_pool.enable()
    message = here.recv_bytes()
    with stopped(sender.pid):
        print(ForkingPickler.loads(message).mean().item())
    sender.kill()


def start_receiver():
    """Returns its process, and a function that sends it a tensor and waits for the drop."""
    here, there = context.Pipe()
    receiver = start(copy_each_turn, there)
    torch_pool.enable()

    def hand_over(tensor):
        here.send([tensor])
        return here.recv()

    return receiver, hand_over


def stopped_receiver():
    """A pause has to know that the tensor was dropped, and releases pages as `empty_cache` does."""
    receiver, hand_over = start_receiver()
    kept = torch.ones(16 * MIB, device="cuda")
    hand_over(kept), hand_over(torch.ones(16 * MIB, device="cuda"))
    with stopped(receiver.pid):
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        torch_pool.pause(), torch_pool.resume()
    print(hand_over(kept))
    receiver.kill()


def driver_files():
    """Counts them in a forked child."""
    if (child := os.fork()) == 0:
        links = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        os._exit(min(255, sum("nvidia" in each for each in links)))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def forking_sender():
    receiver, hand_over = start_receiver()
    hand_over(torch.ones(8, device="cuda"))
    tensor = torch.ones(1024 * MIB, device="cuda")
    counts = {driver_files()}
    sending = threading.Thread(target=hand_over, args=(tensor,))
    sending.start()
    while sending.is_alive():
        counts.add(driver_files())
    print(max(counts) - min(counts))
    receiver.kill()


def keeper_of(tensor):
    """The process that runs in the folder of the socket which the tensor's handle names."""
    folder = tensor.untyped_storage()._share_cuda_()[1].split(b"/")[-2].decode()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().name == folder:
                return int(process.name)
    raise LookupError("there is no keeper")


def stopped_keeper():
    """Only this thread lets the keeper go on, and for that it needs the GIL."""
    receiver, hand_over = start_receiver()
    keeper = keeper_of(torch.ones(8, device="cuda"))
    sending = threading.Thread(target=hand_over, args=(torch.ones(16 * MIB, device="cuda"),))
    with stopped(keeper):
        sending.start()
        sending.join(0.5)
        print(sending.is_alive())
    sending.join()
    os.kill(keeper, signal.SIGKILL)
    while state_of(keeper) not in ("Z", "gone"):  # Only then has it closed its sockets.
        time.sleep(0.001)
    print(hand_over(torch.ones(16 * MIB, device="cuda")))
    receiver.kill()


if __name__ == "__main__":
    scenario = sys.argv[1]
    if scenario in globals():
        globals()[scenario]()
    else:
        if scenario != "stock receiver":
            torch_pool.enable()
        take(sender_has_pool=scenario != "stock sender", kill=scenario == "dead sender")
