"""A small, wide convolutional network that learns in few epochs, after Page 2019, Balsam 2023 and Jordan 2024."""

from torch import Tensor, nn

WHITENED = 24  # the 12 components of a 2x2 colour patch, with both signs


def unit(inputs: int, outputs: int, pool: bool) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.data[:inputs])  # each layer starts by passing its input on
    pooling = [nn.MaxPool2d(2)] * pool
    # Statistics must follow closely, since the weights move fast until the last steps.
    return nn.Sequential(conv, *pooling, nn.BatchNorm2d(outputs, momentum=0.4), nn.GELU())


class SprintNet(nn.Module):
    """Takes normalised pictures (N, 3, H, W) of at least 9 pixels a side, and returns logits (N, num_classes).

    The first convolution is frozen: it is meant to be set by the whitening algorithm. `width` is the first stage's
    channels; 32 gives stages of 32, 64 and 64, and 64 gives 64, 256 and 256.
    """

    def __init__(self, num_classes: int = 10, pretrained: str | None = None, width: int = 32) -> None:
        super().__init__()
        self.whiten = nn.Conv2d(3, WHITENED, 2, bias=False).requires_grad_(False)
        self.activation = nn.GELU()
        wide = min(4, max(2, width // 16)) * width
        self.stages = nn.Sequential()
        for inputs, outputs in ((WHITENED, width), (width, wide), (wide, wide)):
            self.stages.append(nn.Sequential(unit(inputs, outputs, pool=True), unit(outputs, outputs, pool=False)))
        self.fc = nn.Linear(wide, num_classes)
        self.scale = 2.5 * wide**-0.5
        if pretrained:
            from models import weights

            weights.load(self, weights.read(pretrained), head="fc")

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.stages(self.activation(self.whiten(x))).amax((2, 3)) * self.scale)


def sprint_net(num_classes: int = 10, pretrained: str | None = None, width: int = 32) -> SprintNet:
    return SprintNet(num_classes, pretrained, width)
