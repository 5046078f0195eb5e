// Lets the ranks of a segment be threads of one process, with the product's code as it is.
//
// ThreadSanitizer knows memory by its address, so all ranks must get the same mapping of a window.
// And a record lock must belong to a rank's descriptor, not to the process. The linker sends the
// product's calls of mmap, munmap and fcntl through one_process.cpp, which sees to both.
#pragma once

namespace bucketred::testing {

// Another descriptor of the file, with locks of its own.
int reopen(int descriptor);

}  // namespace bucketred::testing
