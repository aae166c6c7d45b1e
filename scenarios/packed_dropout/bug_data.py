"""Dropout between two LSTMs, through `.data`: even p=0 stops the lower one learning."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Echo(nn.Module):
    def __init__(self, features=4, hidden=16, p=0.0):
        super().__init__()
        self.lower = nn.LSTM(features, hidden, batch_first=True)
        self.dropout = nn.Dropout(p)
        self.upper = nn.LSTM(hidden, features, batch_first=True)

    def forward(self, x, lengths):
        packed, _ = self.lower(pack_padded_sequence(x, lengths.cpu(), batch_first=True))
        padded, _ = pad_packed_sequence(packed, batch_first=True)
        padded = self.dropout(padded.data)  # error: gradient-cut
        packed = pack_padded_sequence(padded, lengths.cpu(), batch_first=True)
        packed, _ = self.upper(packed)
        return pad_packed_sequence(packed, batch_first=True)[0]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Echo().to(device)
    x = torch.randn(3, 6, 4, device=device)
    F.mse_loss(model(x, torch.tensor([6, 4, 3])), x).backward()
