"""Models for the tests of folding."""

import pytest

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

IMAGES = (2, 4, 4, 4)  # equal lengths, so that a wrong axis gives wrong numbers and no error


def conv(**options):
    return nn.Conv2d(4, 4, **{"kernel_size": 1} | options)


def norm(**options):
    return nn.BatchNorm2d(4, **options)


class Net(nn.Module):
    """A model of these modules and tensors, whose forward is `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Frozen(nn.Module):
    """A norm written out in arithmetic, as detection models have it."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        shift = self.bias - self.running_mean * scale
        return x * scale.reshape(1, -1, 1, 1) + shift[:, None, None]


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1, self.relu = nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2, self.downsample = nn.BatchNorm2d(outputs), None
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


class ResNet18(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        for stage in range(4):
            outputs = width << stage
            blocks = Block(max(width, outputs // 2), outputs), Block(outputs, outputs)
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(8 * width, 1000)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class RunningNorms(torch.overrides.TorchFunctionMode):
    """Counts the norms that run: PyTorch's function, and the roots of frozen ones."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func in (functional.batch_norm, torch.Tensor.rsqrt)
        return func(*args, **kwargs or {})


def norms_of(model):
    """Return the norms that still normalize. A folded one has only the arrays left."""
    modules = model.named_modules()
    return {n: m for n, m in modules if "running_var" in m._buffers and not hasattr(m, "folded")}


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def snapshot(model):
    """Return all that shows whether a model has been changed."""
    state = {key: (t.data_ptr(), t.tolist()) for key, t in model.state_dict().items()}
    return state, [(name, id(m), m.training, set(vars(m))) for name, m in model.named_modules()]


def trained_resnet_18():
    """Return the model and the file of its weights."""
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = ResNet18().eval()
    model.load_state_dict(pytest.importorskip("safetensors.torch").load_file(path))
    return model, path
