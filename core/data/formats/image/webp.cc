// Decodes WebP with libwebp. Its decoder of animations also reads a still image, as one frame.

#include <webp/decode.h>
#include <webp/demux.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "core/data/formats/image/codecs.h"
#include "core/data/formats/image/exif.h"

namespace lockstep {

absl::StatusOr<StoredImage> DecodeWebp(std::string_view file) {
  const WebPData data = {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  int width = 0;
  int height = 0;
  if (WebPGetInfo(data.bytes, data.size, &width, &height) == 0) {
    return DamagedImage("WebP", "its header is invalid");
  }
  LS_TRY_ASSIGN(PixelLease lease, AdmitImage(height, width, file));
  WebPAnimDecoder* decoder = WebPAnimDecoderNew(&data, /*dec_options=*/nullptr);
  const absl::Cleanup destroy = [&] { WebPAnimDecoderDelete(decoder); };
  WebPAnimInfo info = {};
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (WebPAnimDecoderGetInfo(decoder, &info) == 0 ||
      WebPAnimDecoderGetNext(decoder, &rgba, &timestamp) == 0) {
    return DamagedImage("WebP", "it is truncated or invalid");
  }
  Raster<uint8_t> image(info.canvas_height, info.canvas_width, 4);
  std::copy_n(rgba, image.height * image.width * image.channels, image.pixels.get());

  WebPChunkIterator exif = {};
  WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder), "EXIF", /*chunk_number=*/1, &exif);
  const int orientation =
      ReadOrientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
  WebPDemuxReleaseChunkIterator(&exif);
  return StoredImage{std::move(lease), std::move(image), orientation};
}

}  // namespace lockstep
