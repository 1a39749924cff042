"""Torch's GPU trace, and the stream sanitizer that is built on it. Neither can be turned off, so each has a process."""

from tests.helpers import python


def test_callbacks_get_each_event():
    python("""
        import torch
        from torch.cuda import _gpu_trace

        torch._C._activate_gpu_trace()
        seen = []
        for name, register in vars(_gpu_trace).items():
            if name.startswith("register_callback_for_"):
                register(lambda *ids, kind=name.removeprefix("register_callback_for_"): seen.append((kind, *ids)))

        stream, event = torch.cuda.Stream(), torch.cuda.Event()
        event.record(stream)
        torch.cuda.current_stream().wait_event(event)
        event.synchronize(), stream.synchronize(), torch.cuda.synchronize()
        x = torch.empty(4, device="cuda")
        s, e, address = stream.cuda_stream, event.cuda_event, x.data_ptr()
        x.cpu()
        del x, event
        assert seen == [
            ("stream_creation", s), ("event_creation", e), ("event_record", e, s), ("event_wait", e, 0),
            ("event_synchronization", e), ("stream_synchronization", s), ("device_synchronization",),
            ("memory_allocation", address), ("stream_synchronization", 0), ("memory_deallocation", address),
            ("event_deletion", e),
        ], seen
    """)


def test_the_sanitizer_passes_ordered_work_and_stops_a_race():
    result = python(
        """
        import pytest, torch
        from torch.cuda._sanitizer import CUDASanitizerErrors

        side = torch.cuda.Stream()

        def use_on_side_stream(order):
            torch.cuda.synchronize()
            x = torch.ones(1000, device="cuda")
            order(x)
            with torch.cuda.stream(side):
                x.mul_(2)

        use_on_side_stream(lambda x: side.wait_stream(torch.cuda.current_stream()))
        use_on_side_stream(lambda x: side.wait_event(torch.cuda.current_stream().record_event()))
        use_on_side_stream(lambda x: torch.cuda.current_stream().record_event().synchronize())
        use_on_side_stream(lambda x: torch.cuda.current_stream().synchronize())
        use_on_side_stream(lambda x: torch.cuda.synchronize())
        use_on_side_stream(lambda x: torch.accelerator.synchronize())
        use_on_side_stream(lambda x: torch.zeros(1, device="cuda").item())

        torch.cuda.synchronize()
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                loss = model(torch.randn(4, 8, device="cuda")).sum()
            torch.cuda.current_stream().wait_stream(side)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        with pytest.raises(CUDASanitizerErrors):
            use_on_side_stream(lambda x: None)
        """,
        env={"TORCH_CUDA_SANITIZER": "1"},
    )
    assert result.stderr.count("CSAN detected a possible data race") == 1
