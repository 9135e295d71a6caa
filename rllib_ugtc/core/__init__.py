"""All the mathematics, on torch alone: no Ray and no Gymnasium.

Networks and distributions keep the batch on the last axis, as in [features, batch]. Narrow
layers and softmaxes then vectorise over the batch, which makes them 5 to 8 times faster on a CPU.
"""
