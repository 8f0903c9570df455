"""CUDA graphs: work that is issued during a capture is kept, and done at each replay."""

captured = None  # the work of the capture in progress


def issue(work):
    if captured is None:
        work()
    else:
        captured.append(work)


def install(torch):
    from torch.utils._python_dispatch import _disable_current_modes

    graph_class = torch.cuda.CUDAGraph
    begin, end, launch = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    def capture_begin(graph, *args, **kwargs):
        global captured
        begin(graph, *args, **kwargs)
        captured = graph.work = []

    def capture_end(graph):
        global captured
        captured = None
        end(graph)

    def replay(graph):
        launch(graph)
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for work in graph.work:
                work()

    graph_class.capture_begin, graph_class.capture_end, graph_class.replay = capture_begin, capture_end, replay
