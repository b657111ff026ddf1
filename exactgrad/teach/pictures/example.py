"""The tape on the page of lessons: an MLP from the four first identities."""

from exactgrad.observers import observe
from exactgrad.ops import matvec, mse, relu, tensor
from exactgrad.teach.pictures.recording import Recording

ABOUT = (
    "A network with one hidden layer needs four identities: "
    "matrix times vector, addition, ReLU and mean squared error."
)


def mlp_recording() -> Recording:
    # Easy to follow by hand, yet some results round, and ReLU shuts one hidden unit.
    x, target = tensor([1, 2]), tensor([1, 0])
    w1 = tensor([["0.5", "0.25"], ["-1", "0.25"], ["0.1", "0.2"]], requires_grad=True)
    b1 = tensor(["0.5", "0.25", "0.1"], requires_grad=True)
    w2 = tensor([["1", "-0.5", "0.5"], ["0.5", "2", "0.25"]], requires_grad=True)
    b2 = tensor(["0.2", "-0.4"], requires_grad=True)
    recording = Recording()
    with observe(recording):
        u = matvec(w1, x)
        z = u + b1
        h = relu(z)
        v = matvec(w2, h)
        y = v + b2
        loss = mse(y, target)
        loss.backward()
    recording.name(x=x, W1=w1, b1=b1, u=u, z=z, h=h)
    recording.name(W2=w2, b2=b2, v=v, y=y, target=target, loss=loss)
    return recording
