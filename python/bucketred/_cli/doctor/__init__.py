"""`bucketred doctor`. It runs before the package has loaded its extension, or imported torch.

Only `self_test`, in a process of its own, may import the rest of the package.
"""
