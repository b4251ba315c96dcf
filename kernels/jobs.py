"""The tables that describe background work: the contract between Python and the native workers.

Every entry is an int64. A job is a header of numbers, and of addresses of other tables and of C functions.
"""

# Every job starts with what its threads share, and with the file calls.
(
    LOCK,
    UNLOCK,
    WAIT,
    WAKE,
    MUTEX,
    CONDITION,
    RUNNING,  # threads that have been started and have not ended
    OPEN,
    CLOSE,
    PWRITEV,
    FSYNC,
    FALLOCATE,  # 0 if space is not to be reserved
    MKDIR,
    UNLINK,
    RMDIR,
    OPENDIR,  # these four are 0 where the calls go through Python
    READDIR,
    CLOSEDIR,
    STATX,
    ERRNO,  # the function that finds errno; 0 if a call that fails returns minus its errno
    PATHS,  # for each file, the address of its path
    FLAGS,  # for `open`
    MODE,
    COUNT,  # of files in a batch, or of windows in a save
    WRITE_CALLS,  # it only shows that the writes go on, so threads may race for it
    COMMON_WORDS,
) = range(26)

# A batch makes the same call on many paths.
OPERATION, NEXT, CONTENTS, ERRORS, BATCH_WORDS = range(COMMON_WORDS, COMMON_WORDS + 5)
PUT, SYNC, MAKE_FOLDER, REMOVE_FILE, REMOVE_FOLDER, LIST, STATUS = range(7)
# CONTENTS has an address and a size for each path: of what is put, or of room for the answer. ERRORS gets
# each one's errno, or 0. A listing is a run of entries, each the letter d or f, a name and a slash.

# A save's windows pass through three queues. Each has a head, a tail and the address of COUNT entries.
HEAD, TAIL, ENTRIES, QUEUE_WORDS = range(4)
FILLED, CHECKSUMMED, FINISHED, _AFTER_QUEUES = range(
    COMMON_WORDS, COMMON_WORDS + 4 * QUEUE_WORDS, QUEUE_WORDS
)
(
    WINDOWS,
    SEGMENTS,
    FILES,
    GAPS,  # (offset, size) of what the pack leaves unwritten in a window
    CHUNKS,  # (offset, size) of each chunk in its window
    BUFFERS,  # for each window, the address of the host buffer that holds it
    WINDOW_NANS,  # for each window, whether any chunk has a NaN or an infinity
    OFFSETS,  # for each chunk, where it is in its file
    LENGTHS,  # and its size there, with the CRC
    CRCS,
    DIGESTS,
    CHUNK_NANS,  # a byte for each chunk
    UNWRITTEN,  # for each file, its segments that have not reached a writer
    TABLE_CRCS,
    HASHER,
    WANTS_CRCS,
    WRITES,  # whether the native writers store the windows, and not Python
    DIRECT,  # O_DIRECT, or 0 once the file system has refused it
    SCRATCH,  # block-aligned memory, SCRATCH_BYTES for each writer
    SCRATCH_BYTES,
    OPENED,  # set once the files may be written
    STOPPED,  # set if the windows that are left are to be passed over
    DISCARDED,  # set if they are still to be checksummed, but not written
    RELAYED,  # set if another save takes the buffers next, and so wants them filled even after a stop
    CLOSED,  # set once no more windows will come
    ERROR,  # the errno of the first write that failed
    ERROR_FILE,
    SAVE_WORDS,
) = range(_AFTER_QUEUES, _AFTER_QUEUES + 28)

FIRST_SEGMENT, END_SEGMENT, FIRST_GAP, END_GAP, WINDOW_WORDS = range(5)
# NAN_RULE starts the four words that `host.has_nan` takes.
FILE, FILE_OFFSET, OFFSET, SIZE, FIRST_CHUNK, CHUNK_COUNT, NAN_RULE = range(7)
SEGMENT_WORDS = NAN_RULE + 4
FILE_FIRST_CHUNK, FILE_CHUNKS, SLOTS, DATA_BYTES, TAIL_BYTES, FILE_WORDS = range(6)

# A drain moves one GPU's windows to the host. It calls the CUDA driver, and has no threads of its own.
(
    LAUNCH,
    DOWNLOAD,
    RECORD,
    STREAM_WAIT,
    SYNCHRONIZE,
    PACK_KERNEL,
    FINGERPRINT_KERNEL,
    TABLE,  # these four are device addresses
    INDEX,
    ADDRESSES,
    SUMS,
    PACK_STREAM,
    EVEN_STREAM,
    ODD_STREAM,
    TRANSFERS,
    RING_SLOTS,
    RING_START,  # the first transfer that goes through the ring; those before it were packed in one launch
    PACKS_QUEUED,
    COPIES_QUEUED,
    COPIES_DONE,
    SAVE,  # the job that takes the windows
    DRAIN_WORDS,
) = range(22)
(
    WINDOW,
    FIRST_BLOCK,
    BLOCKS,
    CHECKED,  # whether the packed bytes are fingerprinted
    DEVICE_ADDRESS,
    HOST_ADDRESS,
    BYTES,
    PACKED_EVENT,
    COPIED_EVENT,
    TRANSFER_WORDS,
) = range(10)

# A read fills buffers from files, checks their chunks and unpacks them. Its COUNT is of loads.
(
    PREAD,
    LSEEK,
    FCNTL,
    MMAP,
    MINCORE,
    MUNMAP,
    SET_CONTEXT,
    SET_CAPTURE_MODE,
    UPLOAD,
    LAUNCH_UNPACK,
    RECORD_EVENT,
    SYNCHRONIZE_EVENT,
    COLD_FLAGS,  # O_DIRECT, or 0 if bytes that are not in the page cache are to be read into it
    LOADS,  # COUNT + 1 rows, so that each ends where the next begins
    REQUESTS,
    CHECKS,
    HOST_TABLE,
    GPUS,
    GPU_COUNT,
    READ_BUFFERS,  # the address of each reader's host buffer
    NEXT_READER,
    NEXT_LOAD,
    DELIVERED,  # for each load, whether all of it has reached its tensors
    DELIVERED_COUNT,
    HALTED,  # set if no more loads are to begin
    CUDA_STATUS,  # of the first driver call that failed
    READ_WORDS,
) = range(COMMON_WORDS, COMMON_WORDS + 27)
LOAD_REQUEST, LOAD_CHECK, LOAD_BYTES, LOAD_WORDS = range(4)
# A request starts with the four words of a segment: FILE, FILE_OFFSET, OFFSET and SIZE.
FILE_SIZE, REQUEST_WORDS = range(4, 6)
# The host's table is in the order of the chunks. Rows [CHECK_ROW, CHECK_END_ROW) take this one's bytes.
CHECK_OFFSET, CHECK_SIZE, CHECK_CRC, CHECK_ROW, CHECK_END_ROW, CHECK_WORDS = range(6)
# GPU_BLOCKS has the first block of each load, and the end of the last. GPU_LANES has a lane for each reader.
GPU_CONTEXT, GPU_KERNEL, GPU_TABLE, GPU_INDEX, GPU_BLOCKS, GPU_LANES, GPU_WORDS = range(7)
LANE_STREAM, LANE_EVENT, LANE_BUFFER, LANE_ADDRESSES, LANE_WORDS = range(5)
