// The webcam and the microphone. Each is an element that hands over one file, and lets go of its device when removed.

import { View, html, redraw } from "./views.js";

class Device extends View {
  actions = { finish: () => this.finish(), cancel: () => this.remove() };

  async start(constraints, markup, label) {
    this.stream = await navigator.mediaDevices.getUserMedia(constraints);
    if (!this.isConnected) this.disconnectedCallback();
    this.innerHTML = html`${markup}<button name="finish" class="plain primary">${label}</button><button
      name="cancel" class="plain">Cancel</button>`;
    this.querySelector("button").focus();
  }

  /** Files are named by the time, so that they can be told apart. */
  handOver(parts, stem, type) {
    const time = new Date().toTimeString().slice(0, 8).replaceAll(":", "-");
    this.receive(new File(parts, `${stem} ${time}.${type.split(/[/;]/)[1]}`));
    this.closest(".message-box")?.field.focus();
    this.remove();
  }

  draw() {}

  disconnectedCallback() {
    super.disconnectedCallback();
    this.stream?.getTracks().forEach((track) => track.stop());
  }
}

export class Camera extends Device {
  static title = "webcam";

  async open(receive) {
    this.receive = receive;
    const video = { facingMode: "environment", width: { ideal: 1920 } };
    await this.start({ video }, html`<video autoplay muted playsinline></video>`, "Take the photo");
    this.querySelector("video").srcObject = this.stream;
  }

  finish() {
    const video = this.querySelector("video");
    if (!video.videoWidth) return;
    const canvas = Object.assign(document.createElement("canvas"), { width: video.videoWidth, height: video.videoHeight });
    canvas.getContext("2d").drawImage(video, 0, 0);
    canvas.toBlob((photo) => this.isConnected && this.handOver([photo], "photo", photo.type), "image/jpeg", 0.95);
  }
}

export class Microphone extends Device {
  static title = "microphone";
  #parts = [];

  async open(receive) {
    this.receive = receive;
    await this.start({ audio: true }, html`<span class="recording" role="timer"></span>`, "Stop and attach");
    if (!this.isConnected) return;
    this.recorder = new MediaRecorder(this.stream);
    this.recorder.ondataavailable = ({ data }) => this.#parts.push(data) && redraw();
    this.recorder.onstop = () => this.isConnected && this.handOver(this.#parts, "recording", this.#parts[0].type);
    this.recorder.start(500);
    this.startedAt = Date.now();
    redraw();
  }

  draw() {
    if (!this.startedAt) return;
    this.querySelector(".recording").textContent = `Recording ${new Date(Date.now() - this.startedAt).toISOString().slice(14, 19)}`;
  }

  finish() {
    this.recorder.stop();
  }
}

customElements.define("camera-booth", Camera);
customElements.define("microphone-booth", Microphone);
