# The same files as hack/image puts in its image, for those who have a container engine.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN hack/image --root /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin
# Large, short-lived buffers then go back to the system, and leave no holes in the heap.
ENV MALLOC_MMAP_THRESHOLD_=32768
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/drover"]
